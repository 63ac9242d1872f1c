"""The parts of a Keras call's state that workers send, save and compare."""
