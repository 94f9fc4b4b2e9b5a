# `cmake --build BUILD --target package` makes a .deb for the system that it runs on. It needs dpkg-dev and file.
install(FILES deploy/systemd/allsum-server.service DESTINATION lib/systemd/system)
install(DIRECTORY deploy/monitoring DESTINATION ${CMAKE_INSTALL_DATADIR}/allsum)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The allsum project" CACHE STRING "The .deb's Maintainer field")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The reducer, the allsum command, the libraries and the NCCL plugin.")
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)  # which also has ldconfig run
include(CPack)
