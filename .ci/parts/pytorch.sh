# The recordings still equal PyTorch's answers, and minidnn matches the whole arrays.
need_extension
"$tools/pytest" -q --pytorch=check
