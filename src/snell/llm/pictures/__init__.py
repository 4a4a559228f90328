"""Images in a prompt: from their files to the tokens that stand for them."""
