"""What logging costs, against stock TensorFlow in the same run. See README.md here."""
