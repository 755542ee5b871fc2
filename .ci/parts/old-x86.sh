# The same build runs on an emulated x86-64 CPU that has no AVX.
need_x86 "there is no x86-64 build to emulate"
need_packages qemu-user
need_extension
# OpenBLAS must choose its own kernels for that CPU.
python=(env -u OPENBLAS_CORETYPE qemu-x86_64 -cpu Nehalem "$tools/python")
check_variant portable "${python[@]}"
"${python[@]}" -m pytest -q --backends avx "${kernel_tests[@]}"
