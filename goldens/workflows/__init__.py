"""What a user asks for, one file for each verb: checking, recording, calibrating and auditing."""
