# Building and running the extension under a sanitizer.
# shellcheck shell=bash disable=SC2154

# Instrumented kernels compile slowly. Drops a variant of the copy; avx2 answers to its name.
leave_out() {
    rm -f "minidnn/backends/avx/c/variant_$1.c"
    left_out+=("-D$1_variant=avx2_variant")
}

build_sanitized() {
    # One variant of 16 lanes is enough.
    if grep -qw avx512dq /proc/cpuinfo; then leave_out wide; else leave_out avx512; fi
    # Without forced inlining, a kernel is instrumented once and not once for each tile size.
    CC=gcc build_copy -O1 -g1 -Dalways_inline=unused "${left_out[@]}" "$@"
}

# Takes the sanitizer's library, and then pytest's arguments.
sanitized_pytest() {
    # The C++ runtime must be there from the start too, or the first exception ends the process.
    local preload launch=()
    preload="$(gcc -print-file-name="$1") $(gcc -print-file-name=libstdc++.so)"
    # Older sanitizers cannot start under a new kernel's wider address randomisation.
    if setarch -R true 2>/dev/null; then launch=(setarch -R); fi
    launch+=(env LD_PRELOAD="$preload" "$tools/python")
    "${launch[@]}" -c "import os, minidnn.backends.avx._native as native
assert os.path.samefile(native.__file__, '$extension'), 'not the sanitized build'"
    # Capturing file descriptors would swallow a sanitizer's last words.
    "${launch[@]}" -m pytest -q --capture=sys --backends avx "${@:2}"
}

# Takes tests. Each buffer gets an allocation of its own.
test_addresses() {
    enter_copy
    build_sanitized -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
    export MINIDNN_ISOLATE=1 ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1
    sanitized_pytest libasan.so "${side_by_side[@]}" "$@"
}
