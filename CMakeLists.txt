cmake_minimum_required(VERSION 3.18)
project(occjepa_runtime LANGUAGES CXX)

option(OCCJEPA_STRICT "Treat warnings as errors" OFF)
option(OCCJEPA_TESTS "Build the C++ tests instead of the Python module" OFF)
set(OCCJEPA_SANITIZE "" CACHE STRING "Sanitizers, such as thread or address,undefined")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Fused multiply-add would move crops by a pixel on Arm.
add_compile_options(-ffp-contract=off -Wall -Wextra -Wshadow -Wconversion)
if(OCCJEPA_STRICT)
  add_compile_options(-Werror)
endif()
if(OCCJEPA_SANITIZE)
  add_compile_options(-fsanitize=${OCCJEPA_SANITIZE} -fno-sanitize-recover=all -g -O1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${OCCJEPA_SANITIZE})
endif()

find_package(Threads REQUIRED)
add_library(occjepa_core STATIC
  csrc/common/geometry.cpp csrc/common/thread_pool.cpp csrc/scheduler/box_history.cpp
  csrc/scheduler/crop_rule.cpp csrc/scheduler/frame_store.cpp csrc/scheduler/live_planner.cpp
  csrc/scheduler/load_shedding.cpp csrc/scheduler/offline_planner.cpp csrc/scheduler/planner.cpp
  csrc/scheduler/scheduler.cpp csrc/scheduler/session.cpp csrc/scheduler/window_queue.cpp
  csrc/tracking/box_regression.cpp csrc/tracking/camera_motion.cpp csrc/tracking/distance_field.cpp
  csrc/tracking/kalman_filter.cpp csrc/tracking/refiner.cpp csrc/tracking/shape_alignment.cpp
  csrc/tracking/shape_fusion.cpp csrc/tracking/trajectory.cpp csrc/cuda/dispatcher.cpp
  csrc/cuda/driver.cpp csrc/host/copies.cpp csrc/host/mask_scan.cpp)
# Hidden visibility lets the compiler inline across functions despite -fPIC.
set_target_properties(occjepa_core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8
  CXX_VISIBILITY_PRESET hidden)
# These define file-local constants of the same name.
set_source_files_properties(csrc/tracking/distance_field.cpp csrc/tracking/refiner.cpp
  csrc/tracking/shape_alignment.cpp csrc/tracking/shape_fusion.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(occjepa_core PUBLIC csrc)
target_link_libraries(occjepa_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

if(OCCJEPA_TESTS)
  enable_testing()
  add_subdirectory(tests/native)
else()
  set(PYBIND11_FINDPYTHON ON)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native NO_EXTRAS csrc/bindings/host.cpp csrc/bindings/module.cpp
    csrc/bindings/tracking.cpp)
  target_link_libraries(_native PRIVATE occjepa_core)
  install(TARGETS _native DESTINATION runtime)
  add_subdirectory(csrc/cpu)
endif()
