"""The default method: a hash grid with deferred shading."""
