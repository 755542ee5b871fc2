# The kernels under AddressSanitizer and UBSan.
source .ci/sanitizers.sh
test_addresses tests/avx/test_kernels.py tests/pooling
