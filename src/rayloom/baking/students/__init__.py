"""The baked forms that are trained from a teacher: KiloNeRF, PlenOctree and FastNeRF."""
