# clang builds the kernels without a warning, and they give the right answers.
need_packages clang
enter_copy
CC=clang build_copy
"$tools/python" -m pytest -q "${side_by_side[@]}" --backends avx tests/avx tests/pooling
