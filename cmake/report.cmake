# The page of --report goes into the library.
set(template ${CMAKE_SOURCE_DIR}/src/report/page.html)
set_source_files_properties(src/report/page.c PROPERTIES OBJECT_DEPENDS ${template}
                                                         COMPILE_DEFINITIONS REPORT_TEMPLATE="${template}")
