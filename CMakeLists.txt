cmake_minimum_required(VERSION 3.21...3.30)
project(jax_flash LANGUAGES NONE)

# JAX runs CUDA on Linux only. Elsewhere the package is its Python files.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()

enable_language(CXX)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

function(ask_python variable code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${answer}" PARENT_SCOPE)
endfunction()

# The headers come from Python packages: XLA's from jaxlib, and cuda.h from nvidia-cuda-runtime
# (or a toolkit). Nothing links against CUDA.
ask_python(packages "import sys; print(';'.join(sys.path))")
find_path(XLA_INCLUDE xla/ffi/api/ffi.h HINTS ${packages} PATH_SUFFIXES jaxlib/include
          REQUIRED NO_CACHE)
find_path(CUDA_INCLUDE cuda.h HINTS ${packages} ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
          PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include include REQUIRED NO_CACHE)

nanobind_add_module(_launcher STABLE_ABI NB_SUPPRESS_WARNINGS csrc/launcher.cc)
target_compile_features(_launcher PRIVATE cxx_std_17)
target_compile_options(_launcher PRIVATE -Wall -Wextra)
target_include_directories(_launcher SYSTEM PRIVATE "${XLA_INCLUDE}" "${CUDA_INCLUDE}")
target_link_libraries(_launcher PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _launcher LIBRARY DESTINATION jax_flash)
