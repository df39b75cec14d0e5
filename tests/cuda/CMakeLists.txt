enable_language(CXX) # only to find the compiler that builds kernels for the host

set(kernels ${CMAKE_CURRENT_BINARY_DIR}/kernels)
file(MAKE_DIRECTORY ${kernels})
file(GLOB real_nvrtc ${WHOLESTEP_NVIDIA}/lib/libnvrtc.so.*)
file(GLOB builtins ${WHOLESTEP_NVIDIA}/lib/libnvrtc-builtins.so.*)
file(GLOB real_blas ${WHOLESTEP_NVIDIA}/lib/libcublas.so.*)
file(GLOB real_blas_lt ${WHOLESTEP_NVIDIA}/lib/libcublasLt.so.*)

add_library(declarations OBJECT declarations.c)
target_include_directories(declarations SYSTEM PRIVATE ${WHOLESTEP_NVIDIA}/include)
target_link_libraries(declarations PRIVATE wholestep_core)

file(GLOB doubles CONFIGURE_DEPENDS doubles/*.c)
add_library(cuda_doubles SHARED ${doubles})
set_target_properties(cuda_doubles PROPERTIES C_VISIBILITY_PRESET default)
target_include_directories(cuda_doubles SYSTEM PRIVATE ${WHOLESTEP_NVIDIA}/include)
target_link_libraries(cuda_doubles PRIVATE wholestep_core)
target_link_options(cuda_doubles PRIVATE -Wl,-Bsymbolic-functions)
# The sanitizers cannot follow its coroutines.
target_compile_options(cuda_doubles PRIVATE -O3 -fno-sanitize=all)
target_compile_definitions(cuda_doubles PRIVATE
    REAL_NVRTC="${real_nvrtc}" BUILTINS="${builtins}" CXX="${CMAKE_CXX_COMPILER}" KERNELS_FOLDER="${kernels}"
    EMULATED_H="${CMAKE_CURRENT_SOURCE_DIR}/doubles/emulated.h" DOUBLES_LIBRARY="$<TARGET_FILE:cuda_doubles>")

add_custom_target(cuda_tests DEPENDS declarations)
file(GLOB tests CONFIGURE_DEPENDS test_*.c)
foreach(test IN LISTS tests)
    cmake_path(GET test STEM name)
    add_executable(${name} ${test} gpu_trial.c)
    target_include_directories(${name} PRIVATE ../c)
    target_link_libraries(${name} PRIVATE test_support cuda_doubles)
    target_compile_definitions(${name} PRIVATE DOUBLES_LIBRARY="$<TARGET_FILE:cuda_doubles>"
        REAL_NVRTC="${real_nvrtc}" REAL_BLAS="${real_blas}" REAL_BLAS_LT="${real_blas_lt}")
    add_dependencies(cuda_tests ${name})
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES
        ENVIRONMENT WHOLESTEP_CACHE_DIR=${PROJECT_BINARY_DIR}/cache LABELS cuda TIMEOUT 1800)
endforeach()

# torch's headers take long to compile, so this is not optimised.
if(WHOLESTEP_TORCH)
    add_library(torch_gpu SHARED torch/gpu.cpp)
    target_compile_features(torch_gpu PRIVATE cxx_std_20)
    target_compile_options(torch_gpu PRIVATE -O0 -fno-sanitize=all)
    target_include_directories(torch_gpu SYSTEM PRIVATE ${WHOLESTEP_TORCH}/include)
    target_link_directories(torch_gpu PRIVATE ${WHOLESTEP_TORCH}/lib)
    target_link_libraries(torch_gpu PRIVATE cuda_doubles torch_cpu c10)
    add_dependencies(cuda_tests torch_gpu)
endif()
