# Exported C gives predict's answers under the sanitizers, and the C example works.
need_packages clang
need_extension
"$tools/pytest" -q "${side_by_side[@]}" "${c_export_tests[@]}"
