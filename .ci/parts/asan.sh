# The kernels under AddressSanitizer and UBSan, with each buffer in an allocation of its own.
source .ci/sanitizers.sh
enter_copy
build_sanitized -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
export MINIDNN_ISOLATE=1 ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
sanitized_pytest libasan.so "${side_by_side[@]}" tests/avx/test_kernels.py tests/pooling tests/graphs
