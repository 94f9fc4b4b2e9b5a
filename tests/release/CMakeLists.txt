# What users of a release rely on. Once a release has shipped with a case, that case never changes.
add_library(released_api OBJECT released_api.c)
target_link_libraries(released_api PRIVATE allsum)
