# Optimised builds of exported C, and the web example in a browser.
need_packages clang chromium
command -v node >/dev/null || need_packages nodejs
need_extension
"$tools/pip" install playwright ziglang
"$tools/pytest" -q "${side_by_side[@]}" --slow -m slow "${c_export_tests[@]}"
