# The plug-ins for ONNX Runtime and for Triton. They use only include/kiln, and each exports only its entry points.
function(add_plugin name folder)
  file(GLOB sources CONFIGURE_DEPENDS src/servers/*.c src/servers/${folder}/*.c)
  add_library(${name} MODULE ${sources})
  target_include_directories(${name} PRIVATE src)
  target_link_libraries(${name} PRIVATE kiln PkgConfig::LIBRARIES Threads::Threads)
  target_link_options(${name} PRIVATE LINKER:--as-needed)
endfunction()

# Triton looks for a back end in a folder of the back end's name.
add_plugin(triton_kiln triton)
set_target_properties(triton_kiln PROPERTIES LIBRARY_OUTPUT_DIRECTORY backends/kiln INSTALL_RPATH "$ORIGIN/../..")
install(TARGETS triton_kiln DESTINATION ${CMAKE_INSTALL_LIBDIR}/backends/kiln)

set(KILN_ONNXRUNTIME_HEADERS ${CMAKE_SOURCE_DIR}/build/onnxruntime/include
    CACHE PATH "The folder that holds onnxruntime_c_api.h, of 1.23 or later")
if(SKBUILD)
  execute_process(COMMAND tools/fetch-headers WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})
endif()
file(GLOB PROVIDER_HEADER CONFIGURE_DEPENDS ${KILN_ONNXRUNTIME_HEADERS}/onnxruntime_ep_c_api.h)
if(NOT PROVIDER_HEADER)
  message(NOTICE "Skipping the execution provider: ONNX Runtime's headers are not in ${KILN_ONNXRUNTIME_HEADERS}. "
                 "tools/fetch-headers puts them there.")
  return()
endif()
add_plugin(onnxruntime_kiln onnxruntime)
target_include_directories(onnxruntime_kiln SYSTEM PRIVATE ${KILN_ONNXRUNTIME_HEADERS})
target_link_options(onnxruntime_kiln PRIVATE -z nodelete) # tensors in its memory may outlive its registration
set_target_properties(onnxruntime_kiln PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS onnxruntime_kiln DESTINATION ${CMAKE_INSTALL_LIBDIR})
