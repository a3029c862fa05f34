"""From rays to pictures: samplers, compositing, frames and the `Model` protocol."""
