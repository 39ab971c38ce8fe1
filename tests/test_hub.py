"""Hub downloads, against a closed port and mock servers on loopback."""

import logging
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants

from runtime import hub
from runtime.adapters.sam2_tracker import load_sam
from runtime.choices import DEFAULT_SAM
from runtime.errors import ModelError
from runtime.model.backbone import HubFile
from tests.support import moving_discs, python
from tests.support.command import save_clip

FILE = HubFile("example/backbone", "a" * 40, "model.safetensors", "")
CONTENT = b"weights"


class MockHubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(self.server.status)
        self.send_header("X-Repo-Commit", FILE.revision)
        self.send_header("ETag", "b" * 40)
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)

    def log_message(self, *_):
        pass


@pytest.fixture
def set_endpoint(tmp_path, monkeypatch):
    """Return a function that points this process and its children at a loopback port."""

    def set_port(port):
        endpoint = f"http://127.0.0.1:{port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setenv("HF_ENDPOINT", endpoint)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)
    return set_port


@pytest.fixture
def closed_port(set_endpoint):
    """A bound socket refuses connections until it listens."""
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        set_endpoint(endpoint.getsockname()[1])
        yield endpoint


@pytest.fixture
def mock_hub(set_endpoint):
    with HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.status, server.paths = 200, []
        set_endpoint(server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def retry_delays(monkeypatch):
    delays = []
    monkeypatch.setattr("time.sleep", delays.append)
    return delays


def test_fetch_downloads_once_and_then_sends_no_request(mock_hub):
    assert FILE.fetch().read_bytes() == CONTENT
    mock_hub.paths.clear()
    assert FILE.fetch().read_bytes() == CONTENT
    assert mock_hub.paths == []


def test_fetch_does_not_retry_a_refused_connection(closed_port, retry_delays):
    with pytest.raises(ModelError, match=r"backbone example/backbone .*Connection refused"):
        FILE.fetch()
    assert retry_delays == []


@pytest.mark.parametrize("from_environment", [False, True])
def test_fetch_times_out_without_a_response(closed_port, monkeypatch, from_environment):
    closed_port.listen()
    if from_environment:
        monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "0")
    else:
        monkeypatch.setattr(hub, "_CONNECTION_TIMEOUT_SECONDS", 0)
    with pytest.raises(ModelError, match=r"no response from http://127\.0\.0\.1:\d+ in 0 s"):
        FILE.fetch()


@pytest.mark.parametrize(("status", "is_retried"), [(404, False), (503, True)])
def test_fetch_reports_an_http_error_without_warnings(
    mock_hub, retry_delays, caplog, monkeypatch, status, is_retried
):
    mock_hub.status = status
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    verbosity = huggingface_hub.logging.get_verbosity()
    with pytest.raises(ModelError, match=rf"Hugging Face \(.*\b{status}\b") as raised:
        FILE.fetch()
    assert "\n" not in str(raised.value) and not caplog.records
    assert bool(retry_delays) == is_retried
    assert huggingface_hub.logging.get_verbosity() == verbosity


@pytest.mark.parametrize("name", [DEFAULT_SAM, "example/sam"])
def test_load_sam_does_not_retry_a_refused_connection(closed_port, retry_delays, name):
    with pytest.raises(ModelError, match=rf"SAM 2 model {name} .*Connection refused"):
        load_sam(name, "cpu")
    assert retry_delays == []


def test_load_sam_sends_no_request_for_a_directory(mock_hub, tmp_path):
    with pytest.raises(ModelError, match="could not load SAM 2 from"):
        load_sam(str(tmp_path), "cpu")
    assert mock_hub.paths == []


def test_segment_prints_one_line_when_offline(closed_port, tmp_path):
    inputs = save_clip(tmp_path / "frames", tmp_path / "masks", *moving_discs(2))
    options = "--model", "vitl-128", "-o", tmp_path / "out"
    result = python("-m", "runtime", "segment", *inputs, *options, check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("error: could not download") and "Connection refused" in line
