BlockPattern1d = BlockPattern2d = BlockSparseConfig = PatternError = None
