allsum_library(allsum_net SOURCES address.cpp fd.cpp lookup.cpp socket.cpp thread.cpp zero_copy.cpp
               LINKS allsum_config Threads::Threads)

# Apart, so that only the users of the reducers' protocol link OpenSSL.
allsum_library(allsum_channel SOURCES channel.cpp dial.cpp handshake.cpp record_cipher.cpp stream.cpp tls.cpp
               LINKS allsum_net OpenSSL::SSL)
