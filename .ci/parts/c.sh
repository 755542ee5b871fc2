# Exported C gives predict's answers under the sanitizers, and the C and firmware examples work.
need_packages clang gcc-arm-none-eabi libnewlib-arm-none-eabi qemu-system-arm
need_extension
"$tools/pytest" -q "${side_by_side[@]}" "${c_export_tests[@]}"
