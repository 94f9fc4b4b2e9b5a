# The core's install rules. Nothing installed names the prefix, so the tree can be moved.
# A library joins find_package(allsum) with install(TARGETS ... EXPORT allsum-targets) in its own folder.
include(CMakePackageConfigHelpers)

install(TARGETS allsum-server allsum-cli)
install(TARGETS allsum EXPORT allsum-targets)
install(FILES client/include/allsum/allsum.h client/include/allsum/allsum.hpp
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/allsum)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/allsum)
install(EXPORT allsum-targets NAMESPACE allsum:: DESTINATION ${package_folder})
write_basic_package_version_file(allsum-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/allsum-config.cmake ${PROJECT_BINARY_DIR}/allsum-config-version.cmake
        DESTINATION ${package_folder})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/allsum.pc.in allsum.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/allsum.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
