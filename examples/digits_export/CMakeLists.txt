# EXPORTED is the folder that digits_export.py saved the step in.
cmake_minimum_required(VERSION 3.16)
project(train LANGUAGES C)

add_subdirectory(${EXPORTED} digits)
add_executable(train train.c)
target_link_libraries(train PRIVATE digits::digits)
