cmake_minimum_required(VERSION 3.22)
project(kiln VERSION 0.1.0 LANGUAGES C)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_FLAGS_RELEASE "-O2")

option(KILN_WERROR "Treat warnings as errors" OFF)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wno-missing-field-initializers
                    $<$<BOOL:${KILN_WERROR}>:-Werror>)
set(KILN_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined")
if(KILN_SANITIZE)
  add_compile_options(-g -fsanitize=${KILN_SANITIZE} -fno-sanitize-recover=all)
  add_compile_options($<$<C_COMPILER_ID:Clang>:-fno-sanitize=pointer-overflow>) # the end of an empty list is null + 0
  add_link_options(-fsanitize=${KILN_SANITIZE})
  add_compile_definitions(KILN_SEPARATE_BLOCKS)
endif()
add_compile_definitions(_GNU_SOURCE KILN_VERSION="${PROJECT_VERSION}")

if(SKBUILD) # pip cannot ask for a password, so this helps only root
  execute_process(COMMAND sh -c "[ $(id -u) != 0 ] || tools/install-packages build" WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
endif()
find_package(PkgConfig REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(LIBRARIES REQUIRED IMPORTED_TARGET jansson libprotobuf-c libxxhash libzip yaml-0.1)
pkg_check_modules(PHOTOS REQUIRED IMPORTED_TARGET libexif libjpeg libpng libtiff-4 libwebp libwebpdemux stb)
find_library(ONEDNN dnnl REQUIRED)
find_path(ONEDNN_HEADERS dnnl.h REQUIRED)

# Everything but the command and the plug-ins, as objects, so that unit tests can reach what the shared library hides.
file(GLOB_RECURSE LIBRARY_SOURCES CONFIGURE_DEPENDS src/*.c)
list(FILTER LIBRARY_SOURCES EXCLUDE REGEX "/src/(cli|servers)/")
add_library(kiln_objects OBJECT ${LIBRARY_SOURCES})
target_include_directories(kiln_objects PUBLIC include src ${CMAKE_BINARY_DIR}/generated)
target_include_directories(kiln_objects SYSTEM PRIVATE ${ONEDNN_HEADERS})
target_link_libraries(kiln_objects PUBLIC PkgConfig::LIBRARIES PkgConfig::PHOTOS ${ONEDNN} OpenMP::OpenMP_C
                                          Threads::Threads ${CMAKE_DL_LIBS} m resolv)

# Generated sources, flags for single files, and tests.
file(GLOB PARTS CONFIGURE_DEPENDS cmake/*.cmake)
foreach(part ${PARTS})
  include(${part})
endforeach()

add_library(kiln SHARED)
target_link_libraries(kiln PRIVATE kiln_objects)
target_link_options(kiln PRIVATE -z nodelete) # OpenMP's threads and Jansson go on calling into it
target_include_directories(kiln PUBLIC $<BUILD_INTERFACE:${CMAKE_SOURCE_DIR}/include>)
set_target_properties(kiln PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)

file(GLOB COMMAND_SOURCES CONFIGURE_DEPENDS src/cli/*.c)
add_executable(kiln_command ${COMMAND_SOURCES})
target_link_libraries(kiln_command PRIVATE kiln PkgConfig::LIBRARIES m)
set_target_properties(kiln_command PROPERTIES OUTPUT_NAME kiln BUILD_RPATH_USE_ORIGIN ON)

include(packaging/install.cmake)
