find_path(CUNIT_INCLUDE_DIR CUnit/Basic.h REQUIRED)
find_library(CUNIT_LIBRARY cunit REQUIRED)

file(GLOB tests CONFIGURE_DEPENDS test_*.c)
file(GLOB support CONFIGURE_DEPENDS *.c)
list(REMOVE_ITEM support ${tests})

add_library(test_support STATIC ${support})
target_include_directories(test_support SYSTEM PUBLIC ${CUNIT_INCLUDE_DIR})
target_link_libraries(test_support PUBLIC wholestep_core ${CUNIT_LIBRARY})

# Intel's wheel installs beside the bin folder of its environment, which is on PATH.
cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST prefixes)
list(TRANSFORM prefixes REPLACE "/bin/?$" "")
find_library(ONEDNN_LIBRARY libdnnl.so.3 HINTS ${prefixes} PATH_SUFFIXES lib)

set(environment WHOLESTEP_CACHE_DIR=${PROJECT_BINARY_DIR}/cache)
if(ONEDNN_LIBRARY)
    list(APPEND environment WHOLESTEP_ONEDNN=${ONEDNN_LIBRARY})
endif()

foreach(test IN LISTS tests)
    cmake_path(GET test STEM name)
    add_executable(${name} ${test})
    target_link_libraries(${name} PRIVATE test_support)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 600)
endforeach()
