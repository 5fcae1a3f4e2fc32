"""From a file's records to conversations or text, whatever their fields are called."""
