find_program(PROTOC_C protoc-c REQUIRED)
set(SCHEMA ${CMAKE_BINARY_DIR}/generated/schema.pb-c)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${SCHEMA}.c ${SCHEMA}.h
  COMMAND ${PROTOC_C} --c_out=${CMAKE_BINARY_DIR}/generated -I${CMAKE_SOURCE_DIR}/src/onnx schema.proto
  DEPENDS src/onnx/schema.proto)
target_sources(kiln_objects PRIVATE ${SCHEMA}.c ${SCHEMA}.h)
