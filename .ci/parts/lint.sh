# Style and import rules. All are run, so that one report has every complaint.
failed=0
"$tools/ruff" check || failed=1
"$tools/ruff" format --check || failed=1
git ls-files -z '*.c' '*.h' '*.cu' '*.cuh' | xargs -0 "$tools/clang-format" --dry-run --Werror ||
    failed=1
"$tools/lint-imports" --no-cache --no-logo || failed=1
exit $failed
