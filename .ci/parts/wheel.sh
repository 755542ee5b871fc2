# A wheel, built through the sdist, is complete and does the main job outside the checkout.
enter_copy
"$tools/python" -m build --quiet --outdir "$SCRATCH/dist"
"$tools/python" "$checkout/.ci/check_archives.py" "$SCRATCH"/dist/*.tar.gz "$SCRATCH"/dist/*.whl
install_elsewhere "$SCRATCH"/dist/*.whl
check_main_job
