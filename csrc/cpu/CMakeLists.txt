# One C library for each instruction set. runtime/backends/cpu_library.py opens the best.
find_package(OpenMP)

function(add_cpu_kernels name)
  add_library(_cpu_${name} MODULE attention.cpp int8.cpp norms.cpp rotary.cpp sampling.cpp
    upsample.cpp)
  target_include_directories(_cpu_${name} PRIVATE ..)
  set_target_properties(_cpu_${name} PROPERTIES PREFIX "lib" UNITY_BUILD ON)
  target_compile_options(_cpu_${name} PRIVATE -O3 -ffp-contract=fast ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_cpu_${name} PRIVATE OpenMP::OpenMP_CXX)
  endif()
  install(TARGETS _cpu_${name} DESTINATION runtime)
endfunction()

add_cpu_kernels(default)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_kernels(avx2 -mavx2 -mfma)
  add_cpu_kernels(avx512 ${avx512})
  add_cpu_kernels(avx512_bf16 ${avx512} -mavx512bf16)
endif()
