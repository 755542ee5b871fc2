# The thread pool, and the kernels' division of work among threads, under ThreadSanitizer.
source .ci/sanitizers.sh
enter_copy
leave_out wide
leave_out avx512
build_sanitized -fsanitize=thread
# The pool starts its threads anew in a forked child, which by default is fatal.
export TSAN_OPTIONS=halt_on_error=1:die_after_fork=0
sanitized_pytest libtsan.so tests/avx/test_threads.py
