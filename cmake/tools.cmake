add_executable(operator_table EXCLUDE_FROM_ALL tools/operator_table.c)
target_link_libraries(operator_table PRIVATE kiln_objects)
add_executable(classify EXCLUDE_FROM_ALL examples/classify.c) # so that the linters know how it is compiled
target_link_libraries(classify PRIVATE kiln)
