# Finds oneDNN 3: ONEDNN_INCLUDE_DIR for the build, and ONEDNN_LIBRARY for the C tests to open.

# Intel's wheels install under their environment's prefix, which in an isolated build is not Python's own.
# Its bin folder is on PATH in either case.
cmake_path(CONVERT "$ENV{PATH}" TO_CMAKE_PATH_LIST prefixes)
list(TRANSFORM prefixes REPLACE "/bin/?$" "")

find_path(ONEDNN_INCLUDE_DIR oneapi/dnnl/dnnl_common.h HINTS ${prefixes} PATH_SUFFIXES include) # new in 3.0
find_library(ONEDNN_LIBRARY libdnnl.so.3 HINTS ${prefixes} PATH_SUFFIXES lib)

if(ONEDNN_INCLUDE_DIR)
    message(STATUS "oneDNN 3 headers: ${ONEDNN_INCLUDE_DIR}")
else()
    message(WARNING "oneDNN 3 was not found. wholestep works without it, on its own generated products.")
endif()
