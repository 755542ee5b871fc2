# With no C compiler, both kinds of install succeed and fall back on the numpy backend.
export CC=false
enter_copy
copy=$PWD
install_elsewhere "$copy"
.venv/bin/python "$checkout/.ci/check_fallback.py"
.venv/bin/pip install -e "$copy"
.venv/bin/python "$checkout/.ci/check_fallback.py"
