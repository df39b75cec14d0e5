cmake_minimum_required(VERSION 3.20)
project(wholestep LANGUAGES C)

option(WHOLESTEP_EXTENSION "Build the Python extension" ON)
option(WHOLESTEP_LTO "Optimise the extension at link time, where the compiler can" ON)
option(WHOLESTEP_TESTS "Build the CUnit tests" OFF)
option(WHOLESTEP_TEST_HOOKS "Let tests switch off replay's guards" OFF)
option(WHOLESTEP_FUZZER "Build the libFuzzer target, with clang" OFF)
set(WHOLESTEP_NVIDIA "" CACHE PATH "NVIDIA's include/ and lib/, to build the tests of the CUDA back end too")
set(WHOLESTEP_TORCH "" CACHE PATH "The torch package, to build the simulated GPU of those tests")
option(WHOLESTEP_SANITIZE "Check the core and its generated code with ASan and UBSan" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)

if(WHOLESTEP_SANITIZE)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_link_options(-fsanitize=address,undefined)
    add_compile_definitions(WS_SANITIZE)
endif()

if(WHOLESTEP_EXTENSION)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    if(WHOLESTEP_LTO)
        include(CheckIPOSupported)
        check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
    endif()
endif()

# The core: everything that does not include Python.h.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.c)
list(FILTER core_sources EXCLUDE REGEX "^src/(capture|replay|module)/")

# Generated code is compiled far from this tree, so the headers it starts with travel as strings.
# So do the fixed parts of an exported project. FOLDER/NAME.* becomes ws_FOLDER_NAME.
file(GLOB preludes CONFIGURE_DEPENDS src/kernels/*/prelude/*.h src/export/project/*.in)
foreach(prelude IN LISTS preludes)
    cmake_path(GET prelude STEM name)
    cmake_path(GET prelude PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set(embedded ${PROJECT_BINARY_DIR}/${folder}/${name}.c)
    add_custom_command(
        OUTPUT ${embedded}
        COMMAND ${CMAKE_COMMAND} -DINPUT=${prelude} -DOUTPUT=${embedded} -DSYMBOL=ws_${folder}_${name}
                -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
        DEPENDS ${prelude} cmake/embed.cmake
        VERBATIM)
    list(APPEND core_sources ${embedded})
endforeach()

find_package(Threads REQUIRED)
add_library(wholestep_core STATIC ${core_sources})
target_include_directories(wholestep_core PUBLIC src)
target_link_libraries(wholestep_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

file(GLOB_RECURSE extension_sources CONFIGURE_DEPENDS src/capture/*.c src/replay/*.c src/module/*.c)
if(WHOLESTEP_EXTENSION)
    Python_add_library(_core MODULE WITH_SOABI ${extension_sources})
    target_link_libraries(_core PRIVATE wholestep_core)
    target_compile_definitions(_core PRIVATE $<$<BOOL:${WHOLESTEP_TEST_HOOKS}>:WS_TEST_HOOKS>)
    install(TARGETS _core LIBRARY DESTINATION wholestep)
endif()

if(WHOLESTEP_TESTS)
    enable_testing()
    add_subdirectory(tests/c)
    if(WHOLESTEP_NVIDIA)
        add_subdirectory(tests/cuda)
    endif()
endif()

if(WHOLESTEP_FUZZER)
    add_executable(read_graph tests/c/fuzz/read_graph.c)
    target_link_libraries(read_graph PRIVATE wholestep_core -fsanitize=fuzzer)
endif()
