# For Jetson: build it on the board. The defaults suit JetPack 6.2; docs/jetson.md has JetPack 7's.
ARG BASE=nvcr.io/nvidia/l4t-jetpack:r36.4.0
FROM ${BASE}

# Empty where the base image already has PyTorch and torch-tensorrt.
ARG TORCH_INDEX=https://pypi.jetson-ai-lab.io/jp6/cu126
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ python3-dev python3-pip \
 && rm -rf /var/lib/apt/lists/*
COPY scripts/install-jetson-libraries.sh /tmp/
RUN if [ -n "$TORCH_INDEX" ]; then \
      bash /tmp/install-jetson-libraries.sh && rm -rf /var/lib/apt/lists/* \
      && python3 -m pip install --no-cache-dir --upgrade pip \
      && python3 -m pip install --no-cache-dir --index-url "$TORCH_INDEX" \
           "numpy==1.26.*" "torch==2.8.*" "torch-tensorrt==2.8.*"; \
    fi

WORKDIR /opt/occjepa
COPY . .
RUN bash scripts/install-jetson.sh

# Mount a volume at /cache, so that engines and any downloaded backbone outlive the container.
ENV HF_HOME=/cache/huggingface OCCJEPA_CACHE=/cache/occjepa
WORKDIR /data
ENTRYPOINT ["occjepa"]
CMD ["doctor"]
