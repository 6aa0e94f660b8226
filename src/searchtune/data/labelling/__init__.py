"""Labels real questions from the documents: research, reference answers, key points and their verification."""
