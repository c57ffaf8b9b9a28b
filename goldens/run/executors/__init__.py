"""The ways of running a model: eagerly, compiled or exported."""
