# Registers the Python tests with CTest.
