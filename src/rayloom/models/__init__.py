"""Any kind of model: opening it by what its folder holds, placing it on a device, and the files that it rests on."""
