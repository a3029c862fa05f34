"""FastNeRF (Garbin et al. 2021), whose tables are kept in PlenOctree's leaves."""
