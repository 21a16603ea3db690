Loop = PrevTensorRef = None
