# The last commit installs from a git URL, and does the main job.
install_elsewhere "git+file://$checkout"
check_main_job
