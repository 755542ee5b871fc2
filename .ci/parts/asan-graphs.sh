# Random graphs, and work that is cut up among threads, under AddressSanitizer and UBSan.
source .ci/sanitizers.sh
test_addresses tests/graphs tests/avx/test_threads.py
