# What `make install` installs. A wheel gets the same, inside its package.
if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR lib)
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
include(packaging/servers.cmake)

file(RELATIVE_PATH LIBRARY_FROM_COMMAND ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(kiln_command PROPERTIES INSTALL_RPATH "$ORIGIN/${LIBRARY_FROM_COMMAND}")
install(TARGETS kiln_command)
install(DIRECTORY include/kiln TYPE INCLUDE)
if(SKBUILD) # a wheel cannot hold links, so the library has one name
  set_target_properties(kiln PROPERTIES VERSION 0)
  install(TARGETS kiln LIBRARY NAMELINK_SKIP)
  return()
endif()

install(TARGETS kiln EXPORT kiln INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT kiln NAMESPACE kiln:: FILE kilnConfig.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)
write_basic_package_version_file(kilnConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_BINARY_DIR}/kilnConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/kiln)

file(RELATIVE_PATH HEADERS_FROM_LIBRARY ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(packaging/kiln.pc.in kiln.pc @ONLY)
install(FILES ${CMAKE_BINARY_DIR}/kiln.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(CODE "execute_process(COMMAND ${CMAKE_SOURCE_DIR}/packaging/man-page $<TARGET_FILE:kiln_command>
                              OUTPUT_FILE ${CMAKE_BINARY_DIR}/kiln.1 COMMAND_ERROR_IS_FATAL ANY)")
install(FILES ${CMAKE_BINARY_DIR}/kiln.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES packaging/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME kiln)
