"""What a training step touches: the run, the optimiser, processes and logs; and the MTP head's unrolled loss."""
