"""What goldens costs in time and memory."""
