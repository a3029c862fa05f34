"""From photos or a video to camera poses. Only `sfm/` imports pycolmap, and it runs in a child process."""
