"""The default baked form: 8-bit voxels in pictures, which the web page shows. `baker.py` has the steps in order."""
