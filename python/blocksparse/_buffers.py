BufferDict = BufferList = None
