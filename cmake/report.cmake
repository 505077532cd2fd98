# The page of --report goes into the library.
set(template ${CMAKE_SOURCE_DIR}/src/diagnose/page.html)
set_source_files_properties(src/diagnose/page.c PROPERTIES OBJECT_DEPENDS ${template}
                                                         COMPILE_DEFINITIONS REPORT_TEMPLATE="${template}")
