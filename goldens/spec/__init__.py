"""What is tested: a case, its options, its lanes and the keys of its tensors."""
